"""Calculates what one run of a language program computes, reads and holds, in the forms chosen for it."""

from dataclasses import dataclass, replace

from stages.lib.ir.forms import Forms
from stages.lib.models.facts import ModelFacts
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.ai100.partitions import Partition
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.shared.expert_work import expert_work
from stages.lib.targets.sizing import RunWork

FP16_BYTES, FP32_BYTES, MXINT8_BYTES = 2, 4, 33 / 32


@dataclass(frozen=True)
class Run:
    """Describes a prefill chunk of one program, or a decode step with or without guesses."""

    facts: ModelFacts
    options: CompileOptions[Hardware]
    rows: int
    seq_len: int
    gives_logits: bool = True

    def of(self, partition: Partition) -> "Run":
        """Return one partition's share of the run."""
        hardware = replace(self.options.hardware.of_one_partition, num_devices=partition.devices)
        return replace(
            self,
            facts=self.facts.of_layers(partition.start, partition.stop),
            options=replace(self.options, hardware=hardware),
            gives_logits=partition.stop == self.facts.layers,
        )

    def seconds(self, length: int) -> float:
        """Return the least time that it takes on one partition, whose rates must be known."""
        hardware = self.options.hardware
        assert hardware.core_tflops and hardware.device_gb_per_s
        computing = self._flops(length) / (hardware.num_cores * hardware.core_tflops * 1e12)
        return (
            max(computing, self._bytes_read(length) / hardware.device_gb_per_s / 1e9) / hardware.num_devices
        )

    def effort(self) -> float:
        """Return what partitions are balanced by: the time at a full context, or else the operations."""
        length = self._read_lengths()[-1]
        return self.seconds(length) if self.options.hardware.has_rates else self._flops(length)

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len

    def work(self) -> RunWork:
        lengths = self._read_lengths()
        return RunWork(
            tokens=self.tokens,
            flops=self._flops(lengths[-1]),
            bytes_read=self._bytes_read(lengths[-1]),
            max_tokens_per_s=self._ceiling(lengths[0]),
            max_tokens_per_s_at_full_context=self._ceiling(lengths[-1]),
        )

    def activation_bytes(self) -> int:
        """Return the residual stream and the largest of the steps that read it, each with its operands."""
        layout, context = self.facts.layout, self._forms.context
        length = self._read_lengths()[-1]
        block = -(-length // context.blocks(length))
        cached = layout.kv_heads * context.kv_copies * layout.head_width
        heads = min(layout.heads, context.head_block or layout.heads)
        reads, rows = self._expert_work()
        fetched = 0 if self._forms.experts.name == "dense" else reads * layout.hidden * layout.expert_width
        steps = (
            3 * self.tokens * layout.widest_product * FP16_BYTES,
            2 * block * (self.tokens * heads + self.rows * cached) * FP16_BYTES,
            rows * (layout.hidden + 2 * layout.expert_width) * FP16_BYTES + fetched * self._fetched_bytes,
            self._logit_rows * self.facts.vocab_size * FP32_BYTES * self.gives_logits,
        )
        return round(2 * self.tokens * layout.hidden * FP16_BYTES + max(steps))

    @property
    def _forms(self) -> Forms:
        return self.options.forms or Forms()

    @property
    def _logit_rows(self) -> int:
        return self.tokens if self.seq_len <= self._forms.context.longest_step else self.rows

    @property
    def _weight_bytes(self) -> float:
        return self.options.precision.bytes_per_weight

    @property
    def _fetched_bytes(self) -> float:
        """The bytes of a gathered expert's weight as a product reads it. A 4-bit one is first unpacked."""
        return FP16_BYTES if self.options.precision.quantises else self._weight_bytes

    def _read_lengths(self) -> tuple[int, ...]:
        assert self.options.shapes is not None
        return self._forms.context.read_lengths(self.options.part, self.seq_len) or (
            self.options.shapes.ctx_len,
        )

    def _expert_work(self) -> tuple[int, int]:
        count, k = self.facts.experts, self.facts.layout.experts_per_token or 1
        return expert_work(self._forms.experts, self.tokens, count, k) if count else (0, 0)

    def _parameters(self) -> tuple[int, int, int]:
        """Return the parameters that every token meets, those of the output matrix, and one expert's.

        An expert's are summed over the layers.
        """
        sizes, routed = self.facts.sizes, self.facts.layout.expert_parameters
        common = sizes.parameters - sizes.embedding * (1 if sizes.tied else 2) - routed
        return common, sizes.embedding * self.gives_logits, routed // max(self.facts.experts, 1)

    def _flops(self, length: int) -> int:
        layout, (common, output, expert) = self.facts.layout, self._parameters()
        products = self.tokens * common + self._logit_rows * output + self._expert_work()[1] * expert
        attention = 2 * layout.heads * layout.head_width * positions(self.facts, self._forms, length)
        recurrence = 3 * self.facts.sizes.recurrent_state  # A token reads it twice and writes it once.
        return 2 * (products + self.tokens * (attention + recurrence))

    def _bytes_read(self, length: int) -> int:
        common, output, expert = self._parameters()
        weights = (common + self._expert_work()[0] * expert) * self._weight_bytes
        weights += output * output_bytes(self.options.precision)
        return round(weights + self.rows * slot_bytes(self.facts, self.options, length))

    def _ceiling(self, length: int) -> float | None:
        """A prompt's chunks keep all partitions busy. A decode step passes through them one by one."""
        if not self.options.hardware.has_rates:
            return None
        times = [run.seconds(length) for run in [*map(self.of, self.options.hardware.layout)] or [self]]
        return self.tokens / (max(times) if self.seq_len > self._forms.context.longest_step else sum(times))


def runs(facts: ModelFacts, options: CompileOptions[Hardware]) -> list[Run]:
    """Return those that the program has of a prefill chunk, a decode step and a step with guesses."""
    shapes, part = options.shapes, options.part
    assert shapes is not None
    chunks = [(1 if shapes.full_batch_size else shapes.batch_size, shapes.prefill_seq_len)] * part.prefills
    steps = [(shapes.rows, length) for length in sorted({1, 1 + part.guesses})] * part.decodes
    return [Run(facts, options, rows, seq_len) for rows, seq_len in chunks + steps]


def output_bytes(precision: Precision) -> float:
    """Return the bytes of one weight of the output matrix, which an integer precision leaves in fp16."""
    return FP16_BYTES if precision.quantises else precision.bytes_per_weight


def positions(facts: ModelFacts, forms: Forms, length: int) -> int:
    """Return the positions that all attention layers hold together, of a context of this length."""
    window = facts.sliding_window or 0
    windowed = facts.layout.window_layers if forms.context.keeps_only(window) else 0
    return (
        windowed * (window + forms.context.spare_places) + (facts.layout.attention_layers - windowed) * length
    )


def slot_bytes(facts: ModelFacts, options: CompileOptions[Hardware], length: int) -> float:
    """Return the bytes of one sequence's state, for a context of this length."""
    forms, sizes, layers = options.forms or Forms(), facts.sizes, facts.layout.attention_layers
    mean_length = positions(facts, forms, length) / layers if layers else length
    cached = sizes.kv_per_token * forms.context.kv_copies * mean_length
    cache_bytes = MXINT8_BYTES if options.hardware.mxint8_kv_cache else FP16_BYTES
    # A pending token holds a recurrent layer's inputs twice: before its convolution, and after it.
    pending = 2 * facts.layout.widest_product * (facts.layers - layers) * forms.context.spare_places
    return cached * cache_bytes + (sizes.recurrent_state + pending * bool(sizes.recurrent_state)) * FP16_BYTES

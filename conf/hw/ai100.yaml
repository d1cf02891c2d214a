# Cloud AI 100 Pro: one device of 16 cores and 32 GB.
target: ai100
devices_per_card: 1
cores_per_device: 16
device_memory_gib: 30   # what a program may fill; a model that needs more is refused before it is built
core_tflops: 7.8        # one core's fp16 arithmetic, from which `plan` calculates its ceilings

num_cores: 16           # on each device
num_devices: 1          # 2 or more slice the tensors over devices; auto takes the fewest that fit
partitions: 1           # 2 or more make a pipeline, in which each has some layers and its share of the devices
partition_file: null    # a partition file of your own, in place of num_devices and partitions
mos: null               # how many cores share a weight; null leaves it to the compiler
depth_first: null       # null is true, except for a program that only prefills
sub_functions: false    # compile each kind of layer once instead of inlining it
experts: auto           # gathered, dense or packed; auto chooses for each program from its shapes
sampler: host           # device draws tokens on the card; guided also applies grammars there
mxint8_kv_cache: false  # keys and values only; recurrent state stays fp16
fp32_nodes: []          # nodes kept in fp32, each named by its first output; auto finds them
extra_flags: []         # passed to the compiler as they are: ['-ols=2']

attention_block_size: null  # the most positions scored at once; null chooses, and 0 reads the cache whole
retain_full_kv: false   # true keeps every token in layers that attend only to a sliding window
replicate_kv_heads: true  # copy KV heads where the devices outnumber them
state_tag: null         # a suffix for the names of state ports; disaggregated vLLM needs vllmKvCache

sdk: auto               # auto: without an SDK, write the compiler's inputs and no QPC. required: fail
sdk_root: /opt/qti-aic
sdk_version: null       # null is the installed one; name one to use a QPC that another machine built
device_ids: []          # the QIDs to run on; empty takes the first that are ready
state_memory: null      # at run time: the most host memory for state, such as 2GB; null follows the machine

# What one program does differently. null follows the setting above.
prefill: &inherit       # prefill and decode are for mode=disaggregated
  num_cores: null
  num_devices: null
  partitions: null
  partition_file: null
  mos: null
  depth_first: null
  sub_functions: null
  experts: null
  fp32_nodes: null
  extra_flags: null
  device_ids: null
decode: *inherit
head: *inherit          # the draft head of speculation.method=mtp; it takes the cores that the model leaves
vision: *inherit

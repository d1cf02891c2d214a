# The Hexagon NPU of a Snapdragon X Elite or X Plus laptop. It needs the `hexagon` extra.
target: hexagon
chip: sc8380xp
binary_size: 512MiB
host_binaries: true
state_memory: null

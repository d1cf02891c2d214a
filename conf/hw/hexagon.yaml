# The Hexagon NPU of a Snapdragon X Elite or X Plus laptop. It needs the `hexagon` extra.
target: hexagon
chip: sc8380xp
binary_size: 512MiB  # the most weights in one binary; a larger model is cut by layers
host_binaries: true  # also compile the binaries that the emulator needs on a machine without the NPU
state_memory: null   # at run time: the most host memory for state and kept prefixes; null follows the machine

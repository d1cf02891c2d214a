# The Hexagon NPU of a Linux board with a QCS9075.
defaults:
  - hexagon
  - _self_

chip: qcs9075

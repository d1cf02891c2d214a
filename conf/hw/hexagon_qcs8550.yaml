# The Hexagon NPU of a Linux board with a QCS8550.
defaults:
  - hexagon
  - _self_

chip: qcs8550

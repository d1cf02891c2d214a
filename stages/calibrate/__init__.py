"""The calibrate stage rounds weights so that they lose least on a text, within a size.

The survey runs the original model forwards and backwards over the text. That gives each matrix a Hessian,
from which follows the KL that each scheme would add, the kernels' rounding of activations included. Each
expert has its own Hessian, which leans on the whole layer's while its tokens are few.

The second step gives each tensor the scheme by which the sum of those losses is least within the size. All
experts of a layer share one. It then searches each block's scale, and rounds the columns in order of falling
activation, each making up for the errors of those before it.

Validation checks that the export holds exactly these weights, and that each row is within one rounding step
of the checkpoint's, as a root mean square.
"""

"""The descriptions of the keys that mean the same in several operations."""

M = "The number of rows of A and of the output."
N = "The number of columns of B and of the output."
K = "The number of terms in each sum: the columns of A and the rows of B."
LAYOUT = "The memory order of A and of B: `n` is row-major, and `t` is column-major."
DTYPE = "The type of the inputs and outputs."
BACKWARD = "Check the gradients of these inputs, in place of the forward result."
PAD = "The number of unused elements after each innermost row of an input."
OFFSET = "The number of elements from an aligned address to the start of an input."
TF32 = "Declares that f32 inputs may be cut to TF32's 11 bits."
FAST_ACC = "Declares that FP8 products may be added in the matrix unit alone."
PARTIALS = "Declares that partial results may be rounded to this type, which must be the output's."
SUBNORMALS = "`flush` declares that subnormal inputs and results may be taken for zero."

# The keys that each operand has. X stands for the operand's name.
PAD_X = "The number of unused elements after each innermost row of X."
OFFSET_X = "The number of elements from an aligned address to the start of X."
VIEW_X = "How the strides of X differ from those of its plain layout."

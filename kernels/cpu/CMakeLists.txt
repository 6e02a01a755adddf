nibble_library(kernels_cpu FOLDERS . USES kernels_layer)

"""The ops of the forward pass. `ops.Kernels` is the interface; `twin` and `gpu` implement it."""

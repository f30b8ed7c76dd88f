"""Speed beside dense attention and other sparse kernels, checked before it is timed."""

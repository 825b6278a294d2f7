"""The host engine: libjpeg-turbo region decoding and fused vector kernels, equal to Pillow bit for bit."""

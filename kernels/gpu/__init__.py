"""What the back ends for CUDA and Metal share."""

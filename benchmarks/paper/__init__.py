"""The experiments of Jandial et al. (2020), sections 4 to 6."""

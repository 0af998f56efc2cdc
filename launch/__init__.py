"""The command line, local ranks and the torchx component."""

"""What everything else stands on: the grid, argument checks, dropout and users' functions."""

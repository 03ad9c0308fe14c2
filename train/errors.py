class TrainError(Exception):
    """Something the user can put right. The command prints it as one line, with no traceback."""

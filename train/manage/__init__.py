"""What surrounds the training: config files, run folders, checkpoints, clusters, the terminal.

It imports the model and the loop, and they never import it. Start reading at session.py.
"""

"""Records a forward pass as a graph, replays it, and analyses its liveness and channel groups."""

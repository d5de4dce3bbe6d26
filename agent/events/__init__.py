"""What happens on the node, published once as a typed event. History, the log and metrics subscribe."""

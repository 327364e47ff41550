"""The protocol between nodes and the coordinator: the key, the messages, and the deadlines of both sides."""

"""How nodes talk to the coordinator: the key, the messages, and the deadlines of both sides."""

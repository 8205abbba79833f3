"""The port: connections, the guard, the routes, and the sending of replies."""

"""Each feature's work, done with the library that a user would otherwise call.

A peer also runs as a script, to be compared with a command. A module here therefore imports only
what its own peers need.
"""

"""How each kind of device compiles and runs a trace."""

"""The code that calls a runtime. It runs in this process, or on the device that --runner reaches.

These modules are sent to the device as source, with `planc.base.errors` and `planc.runtime.imports`. So they may import
only each other, the standard library and numpy, and must be valid Python 3.8. Annotations are not evaluated there.
"""

"""Run a kernel as the vendor compiled it for an A2 or A3: the IR that `hivmc`, the compiler's last stage, would read.

That IR has its on-chip addresses planned, its work split between a cube core and two vector cores, and its
synchronisation inserted. The simulator runs it on poisoned memory, and raises a `KernelError` for an access out of
bounds, a race, a deadlock or a misused flag. It says nothing of time.

| Module | Holds |
|---|---|
| `parser` | MLIR's generic form, read into operations |
| `pipes` | What each pipe of a core knows to have finished, and the flags that tell it |
| `memory` | Memories, views of them, and the checks of bounds and races |
| `scalars`, `operations` | The meaning of each operation of the IR |
| `library` | Stand-ins for the vendor's routines, which the IR calls |
| `cores` | The cores, control flow, and a launch |
"""

"""The same workflows in each SDK. `build(shape, count, seconds, client)` returns a Lambda handler.

`connect()` gives its real client, and with none it makes that at first use.
 Every item is one step, and the shapes are:

- steps: one after another
- threads: a map with a context for each item, 64 at once
- leanest: the same items, in the SDK's fastest layout
- cores: a CPU-heavy map
- map_steps: the same, with no context for an item
- gather: async steps under asyncio.gather, which sleep instead of computing

Only this SDK has pure steps, which its `build` takes as an option.
"""

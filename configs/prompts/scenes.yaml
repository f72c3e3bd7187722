# The captions of the rendered scenes.
version: 1
categories:
  mountain: [mountain at sunset, mountain at noon, mountain at dawn, mountain at dusk]
  desert: [desert at noon, desert at dusk, desert at sunset, desert at dawn]
  ocean: [ocean at dawn, ocean at sunset, ocean at dusk, ocean at noon]
  forest: [forest at noon, forest at dawn, forest at sunset, forest at dusk]

chips:
  - {name: gfx1260, like: gfx1250, main: true, shapes: unknown}

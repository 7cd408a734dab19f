expect:
  - when: {backend: "*:tiled_with_bug", m: "%128!=0", k: "%64!=0"}
    xfail: the last tile of rows loses the tail of K
  - {when: {target: gfx1250-all, id: "*gsu*"}, flaky: split-K race}
  - {when: {simulator: true, k: ">=4096"}, override: {timeout: 20m}, reason: the simulator is slow}

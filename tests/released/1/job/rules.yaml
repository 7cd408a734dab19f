expect:
  - {when: {target: gfx120X, backend: torch, m: "<16"}, xfail: small tiles, symptom: NaN}
  - {when: {version: {hipblaslt: "<1.3"}, dtype: i8}, skip: not written}
  - {when: {op: conv}, allow: [unsupported], reason: not built}
  - {when: {simulator: true}, override: {timeout: 20m, env: [SLOW=1], repeat: 1, declare: tf32, backend: numpy}, reason: slow}

def loses_a_term(a, b):
    return a[:, :32] @ b[:32]

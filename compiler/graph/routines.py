def discovered(name, type, atol):
    return None

def random_body():
    pass

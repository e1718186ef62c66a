def is_scenario(test):
    return False

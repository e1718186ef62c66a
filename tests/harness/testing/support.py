world = []  # what steps, tools, undos and models have done


def did(what):
    world.append(what)
    return what

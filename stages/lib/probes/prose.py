"""Ordinary text of a few kinds, written for this project, of which the probes are made."""

ESSAY = """\
A lighthouse is a simple idea that took a very long time to get right. The earliest ones were open fires on \
hills, and they wasted almost all of their light on the sky and the ground. Sailors complained that they \
could not see them until they were already among the rocks. Mirrors helped, but smoke blackened the metal \
within weeks, and the keepers spent their days polishing what the night had spoiled. The real improvement \
came with lenses. A single lens large enough for the job would have been too thick and too heavy to lift, so \
the glass was cut into rings, each of which bent the light by just the right amount. The beam could now be \
seen from more than twenty miles away, which is about as far as the curve of the earth allows.

That success created a new problem. When every headland had a bright light, a captain who had been lost in \
fog for three days could not tell one from another. The answer was to give each tower a signature. The lens \
was set on a bath of mercury and turned by clockwork, so that one light flashed twice every ten seconds and \
its neighbour flashed once every five. The patterns were printed on the charts, and a navigator with a watch \
could work out where the ship was in less than a minute. Somebody still had to wind the clockwork, carry the \
oil up the stairs and write down the weather, and for more than a hundred years whole families lived on bare \
islands to do it. Today nearly all of the lights are automatic, and most ships find their way by satellite, \
but the towers are kept in working order, because a light on a rock does not depend on anything else.
"""
RECIPE = """\
To make a plain loaf of bread, mix 500 grams of flour with 350 grams of warm water, two teaspoons of salt \
and a little yeast. Cover the bowl and leave it overnight. In the morning, fold the dough a few times, let \
it rise for another hour, and bake it in a very hot oven until the crust is dark brown and sounds hollow.
"""
CODE = '''\
def average(numbers):
    """Return the mean of a list of numbers."""
    if not numbers:
        raise ValueError("the list is empty")
    return sum(numbers) / len(numbers)
'''
QUESTION = "What is the tallest mountain in Africa, and in which country would you find it?\n"

"""The prompts of the speculation suite. A model wrote them before anything was tuned, and they stay fixed."""

_LETTER = """Dear neighbours,

The footbridge over Alder Brook will be closed from Monday the third of March until the end of April. \
An inspection last autumn found that two of the oak beams under the deck have begun to rot, and the council \
has decided to replace all six while the weather is dry. The handrails will be taken down, repainted and put \
back, and the steps on the northern bank will become a ramp, so that prams and wheelchairs can cross at last.

While the work goes on, please use the road bridge by the mill, which adds about ten minutes to the walk to \
the station. The school has agreed to open its side gate at eight each morning, so that children from the \
southern streets need not walk along the main road. A volunteer will stand at the crossing until nine.

The builders will work on weekdays between half past seven and five. They expect the loudest days to fall in \
the second week, when the old beams are cut out. Their lorries will park behind the village hall, and the \
lane beside it must be kept clear. Dogs should be kept on a lead near the fence.

When the bridge opens again, we will hold a small picnic on the green. Everyone is welcome, and we would be \
glad of cakes, chairs and helping hands. If you have questions, leave a note in the box at the post office.

With thanks for your patience,
The parish clerk"""

_MANUAL = """Before you use the bread maker for the first time, wash the pan and the kneading blade in warm \
water and dry them well. Stand the machine on a level surface, at least ten centimetres from any wall, and \
make sure that the vents are not covered.

Always add the ingredients in the same order. Pour in the water first, then the oil, the sugar and the salt. \
Cover the liquid with the flour, make a shallow hollow in the top, and put the yeast into the hollow. The \
yeast must not touch the water or the salt before the kneading begins, especially if you use the timer.

Close the lid and press the menu button until the display shows the programme that you want. The basic \
programme takes three hours, and the wholemeal programme takes four. Choose a light, medium or dark crust, \
and then press start. After twenty minutes the machine beeps, and you may add nuts, seeds or dried fruit.

When the loaf is ready, put on oven gloves and lift the pan out by its handle. Turn it upside down and shake \
it gently until the bread slides out. If the blade stays in the loaf, remove it with the hook. Let the bread \
cool on a rack for half an hour before you slice it.

Unplug the machine before you clean it. Wipe the inside with a damp cloth, and never put the pan in a \
dishwasher, because that would damage its coating."""

COPYING = (
    f"Repeat this letter word for word.\n\n{_LETTER}",
    f"Copy this letter, but change March to May and April to June.\n\n{_LETTER}",
    f"Quote the following instructions in full, exactly as they are written.\n\n{_MANUAL}",
    f"Correct any mistakes of spelling in this text, and give the whole text back.\n\n{_MANUAL}",
)
"""Each asks to quote or to edit a text of about 300 tokens."""

PROSE = (
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain to a curious child why the seasons change.",
    "Describe a busy market in a harbour town at dawn.",
    "What should someone think about before they move to another country?",
    "Write a speech that thanks a retiring school teacher.",
    "Compare travelling by train with travelling by car.",
    "Tell me how the printing press changed Europe.",
    "Write a diary entry of a gardener after a stormy night.",
)
"""Each asks for free prose, which the prompt gives no help in guessing."""

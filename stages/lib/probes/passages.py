"""The text on which the cost of a precision is measured. It was written for this project."""

# ruff: noqa: RUF001

_PROSE = (
    """\
Marta had meant to leave before the rain, but the last customer wanted every button in the shop laid out on \
the counter, and by the time he had chosen four of them the street was running with water. She locked the \
door and sat down among the coats. Her father used to say that a tailor hears more confessions than a \
priest, because nobody can lie with their arms held out. She had never believed him until this spring, when \
the mayor's wife came in to have a black dress let out and mentioned, while looking at the ceiling, that her \
husband was in perfect health. That had been in April. It was now the second week of June, the dress had \
been collected and paid for, and the flag on the town hall had been at half mast since breakfast.
""",
    """\
Most lakes in temperate regions turn over twice a year. Water is densest at about four degrees Celsius, so \
in summer a warm layer floats on a cold one, and the two hardly mix. Bacteria in the depths slowly use up \
the oxygen there, while algae near the surface exhaust the phosphorus. When the autumn air cools the upper \
layer, the difference in density vanishes, and a single windy night can stir the whole basin. Oxygen is \
carried down, nutrients are carried up, and a brief bloom often follows. Under the winter ice the layers \
form again, this time with the coldest water on top. Long records from alpine lakes show that milder winters \
have made the mixing shallower and less regular, with consequences for trout and other fish that need cold \
water.
""",
    """\
The regional transport authority said on Tuesday that it would delay the opening of its northern tram line \
by at least fourteen months, after engineers found that two bridges along the route could not carry the new \
vehicles. The project, first approved at a cost of 310 million, is now expected to need a further 85 \
million. "We should have surveyed them earlier, and we did not," the authority's chair told reporters. Shop \
owners along the route, some of whom have had trenches outside their doors for three years, called for \
compensation. Opposition councillors demanded an independent inquiry, and asked why the contractor had \
received a bonus in March. Replacement buses will run every twelve minutes on weekdays, and season tickets \
will stay valid.
""",
    """\
7. Storage and return of goods. (a) The Depositor warrants that it owns the goods, or is authorised by their \
owner to accept these terms, and that none of them is perishable, flammable or unlawful to possess. (b) The \
Keeper shall take reasonable care of the goods, but is not liable for loss caused by flood, vermin or any \
defect in their packing, unless that loss results from its own negligence. (c) If any charge remains unpaid \
sixty days after written notice, the Keeper may sell so much of the goods as is needed to recover it, and \
shall hold the balance for the Depositor without interest. (d) Nothing in this clause limits a right that \
cannot be excluded by law. A waiver on one occasion does not bind either party on any later occasion.
""",
)

_CODE = (
    '''\
import csv
from collections import defaultdict


def overdue_by_reader(path, today, grace_days=3):
    """Return each reader's late books, the longest overdue first."""
    late = defaultdict(list)
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["returned"]:
                continue
            days = (today - parse_date(row["due"])).days - grace_days
            if days > 0:
                late[row["reader"]].append((days, row["title"]))
    return {reader: sorted(books, reverse=True) for reader, books in late.items()}


def fine(days, rate=0.25, cap=12.0):
    return min(cap, round(days * rate, 2))
''',
    """\
export async function loadForecast(station, { retries = 2, signal } = {}) {
  const url = `/api/stations/${encodeURIComponent(station)}/forecast`;
  for (let attempt = 0; ; attempt++) {
    const response = await fetch(url, { signal });
    if (response.ok) {
      const { hours } = await response.json();
      return hours.filter((hour) => hour.wind !== null).map(toChartPoint);
    }
    if (response.status < 500 || attempt >= retries) {
      throw new Error(`No forecast for ${station}: ${response.status}`);
    }
    await new Promise((resolve) => setTimeout(resolve, 400 * 2 ** attempt));
  }
}
""",
    """\
/* Copy up to n samples out of the ring, and return how many there were. */
size_t ring_read(struct ring *r, int16_t *out, size_t n)
{
    size_t ready = (r->head - r->tail) & (r->capacity - 1);
    if (n > ready)
        n = ready;
    for (size_t i = 0; i < n; i++) {
        int32_t scaled = (r->samples[r->tail] * r->gain) >> 8;
        out[i] = scaled > INT16_MAX ? INT16_MAX : scaled < INT16_MIN ? INT16_MIN : scaled;
        r->tail = (r->tail + 1) & (r->capacity - 1);
    }
    r->underruns += n == 0;
    return n;
}
""",
    """\
-- Find the greenhouses whose harvest fell for two months in a row.
WITH monthly AS (
    SELECT g.name, date_trunc('month', h.picked_at) AS month, SUM(h.kilograms) AS total
    FROM harvests h
    JOIN greenhouses g ON g.id = h.greenhouse_id
    WHERE h.crop IN ('tomato', 'pepper') AND h.rejected = FALSE
    GROUP BY 1, 2
), compared AS (
    SELECT *, LAG(total) OVER w AS previous, LAG(total, 2) OVER w AS earlier
    FROM monthly
    WINDOW w AS (PARTITION BY name ORDER BY month)
)
SELECT name, month, ROUND(100.0 * total / earlier, 1) AS percent
FROM compared
WHERE total < previous AND previous < earlier
ORDER BY percent;
""",
)

_CHAT = (
    """\
User: My bike makes a clicking noise, but only when I pedal hard uphill. Any idea what it could be?
Assistant: A click under load usually comes from the pedals, the cranks or the saddle. Does it happen once \
for each turn of the pedals, and does it go on when you stand up?
User: once per turn, on the left I think. standing doesn't change it
Assistant: Then we can rule out the saddle. Take off the left pedal, clean and grease its thread, and \
tighten it firmly. Remember that it unscrews clockwise. If the noise is still there, check the bolt that \
holds the crank arm.
User: Thanks! Is it safe to ride to work tomorrow?
Assistant: Yes, provided that nothing wobbles when you push the crank from side to side.
""",
    """\
User: A tank holds 840 litres. One pipe fills it in 12 minutes, and a drain empties it in 21. How long does \
it take to fill if both are open?
Assistant: Work out each rate first.
1. The pipe adds 840 / 12 = 70 litres a minute.
2. The drain removes 840 / 21 = 40 litres a minute.
3. Together they add 70 - 40 = 30 litres a minute.
So the tank is full after 840 / 30 = **28 minutes**.
User: And if someone closes the drain after 14 minutes?
Assistant: By then it holds 14 * 30 = 420 litres. The other 420 take 6 minutes, which makes 20 in all.
""",
    """\
System: You help the guests of a small hotel. Be brief, and call a tool when you need a fact.
User: Hi, we're arriving on Friday with a dog, probably after midnight. Is that a problem? The booking is \
under Okafor.
Assistant: {"tool": "find_booking", "arguments": {"surname": "Okafor", "arrival": "Friday"}}
Tool: {"room": 14, "nights": 3, "pets_allowed": false, "alternatives": [{"room": 2, "extra_per_night": 15}]}
Assistant: A late arrival is fine, and we will send you a code for the door. Room 14 doesn't take pets, but \
I can move you to room 2, by the garden, for 15 more a night. Shall I do that?
User: Yes please, go ahead.
""",
    """\
User: Can you make this sound less angry? "I have asked three times for the figures and I am tired of \
covering for your team."
Assistant: Here is a calmer version:

"I'm following up on the quarterly figures, which I need in order to finish the report. Could you send them \
by noon on Thursday? If something is holding them up, let me know and we can work out what to tell the \
client."

It keeps the deadline and drops the blame.
User: Hmm, that's a bit too soft. I do want him to know that I've asked before.
Assistant: Then open with the dates: "I asked for these on the 3rd, the 10th and the 17th, and I can't delay \
the report again." Plain facts are firm without being rude.
""",
)

_OTHER_LANGUAGES = (
    """\
El mercado de mi barrio abre a las siete, pero los cocineros de los restaurantes llegan mucho antes y \
esperan junto a la puerta de carga con un café en la mano. Dicen que el mejor pescado nunca llega al \
mostrador. Mi abuela, que vendió fruta allí durante cuarenta años, conocía a cada cliente por su manera de \
tocar los melocotones, y fiaba solamente a quienes no los apretaban. Cuando el ayuntamiento quiso derribar \
el edificio para construir un aparcamiento, fue ella quien recogió las firmas, puesto por puesto, en un \
cuaderno de cuentas. Hoy la mitad de los locales sirve comida a los turistas, y los alquileres se han \
triplicado, aunque todavía queda un hombre que afila cuchillos los sábados por la mañana.
""",
    """\
Wer eine alte Wohnung mit Holzfenstern bezieht, sollte im ersten Winter besonders auf die Luftfeuchtigkeit \
achten. Beim Kochen, Duschen und Wäschetrocknen gelangen täglich mehrere Liter Wasser in die Raumluft, die \
sich an den kältesten Stellen niederschlagen, meist hinter Schränken an der Außenwand. Es genügt nicht, ein \
Fenster stundenlang zu kippen, denn dabei kühlt vor allem das Mauerwerk aus. Besser ist es, dreimal am Tag \
für fünf Minuten alle Fenster weit zu öffnen. Zeigen sich trotzdem dunkle Flecken, muss der Vermieter \
schriftlich benachrichtigt werden, am besten mit Fotos und einem Protokoll der gemessenen Temperaturen. Ob \
die Miete gemindert werden darf, hängt davon ab, wer den Schaden verursacht hat.
""",
    """\
我小时候住在一条河边，镇上只有一座石桥。每到春天，上游的雪化了，河水就会漫过最低的几级台阶，\
卖菜的人只好把担子挑到桥上去。外公在桥头修了三十年钟表，他的桌子很小，抽屉却多得数不清。\
他常说，修表最难的不是找到毛病，而是忍住不去碰那些没有坏的零件。后来公路通了，年轻人陆续去了城里，\
戴手表的人也越来越少。去年我回去的时候，铺子已经改成了快递站，门口堆满了纸箱。\
新来的店主听说我是谁以后，从柜子后面拿出一个铁盒，里面是十几只修好了却一直没有人来取的旧表，\
每一只上都系着写有姓名和日期的纸条。我试着给其中一只上了发条，它居然又走了起来。
""",
    """\
Ночной поезд отправлялся без четверти одиннадцать, и к полуночи в вагоне уже все знали, кто куда едет. \
Пожилой геолог возвращался с конференции, студентка везла бабушке котёнка, а молчаливый человек у окна \
оказался настройщиком роялей. Он рассказал, что в маленьких городах инструменты чаще всего портятся не от \
старости, а от батарей отопления, рядом с которыми их ставят. Проводница принесла чай и предупредила, что на \
следующей станции стоянка сокращена до двух минут. За окном тянулся тёмный лес, изредка мелькали огни \
переездов. Утром выяснилось, что котёнок выбрался из корзины и всю ночь проспал в чужом ботинке, а геолог \
едва не пропустил свою остановку.
""",
)

PASSAGES = {"prose": _PROSE, "code": _CODE, "chat": _CHAT, "other languages": _OTHER_LANGUAGES}
"""The passages of each kind. Each has more than `inputs.PASSAGE_TOKENS` tokens."""

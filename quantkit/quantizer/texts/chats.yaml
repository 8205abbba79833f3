# The user's side of conversations, which a model answers in its chat template.
# Model-written: a language model wrote them for quantkit. Names, figures and events may be invented.
# Every fifth of a kind is held out of calibration, for scoring.
#
# An entry is a list of turns, or has `turns` and a `system` prompt or `tools`. A tool's parameters are all
# required strings. With `call` and `result`, the model has already called the first tool.

conversation:
  - ["My sourdough comes out flat and dense every time. What am I doing wrong?", "The kitchen is about 17 °C. Does that matter?"]
  - system: You are a patient history tutor. Keep your answers short.
    turns: ["Why did the Western Roman Empire fall while the East survived?", "Which of those do historians dispute most?"]
  - ["Write a short story about a lighthouse keeper who gets a letter meant for someone else.", "Now give it a darker ending."]
  - ["hey, rough day. got passed over for a promotion and i can't stop replaying it", "i guess. should i say something to my manager?"]
  - ["Plan three days in Lisbon for two adults and a six-year-old, on a small budget.", "What if it rains?"]
  - ["How do vaccines train the immune system?", "So why do I need a new flu shot every year?"]
  - system: You answer customers of an internet provider. Be polite, and never promise a refund.
    turns: ["This is the third outage this week and I work from home!!", "I already restarted it. The light is orange."]
  - ["Draft an email asking my landlord to fix the heating. Firm but friendly.", "Shorter, and mention that I have a baby."]
  - ["What's the difference between an index fund and an ETF?", "Put that in a table."]
  - ["Recommend five novels for someone who loved Frankenstein, with a line on each.", "I've read the second one. Another?"]
  - ["Is free will compatible with determinism? Argue both sides.", "I don't buy the second argument."]
  - system: You are Brannoch, a grumpy innkeeper in a fantasy world. Stay in character.
    turns: ["*shakes the snow off my cloak* Any rooms left?", "What do you know about the ruins up north?"]
  - ["How do I get into my neighbour's wifi without them knowing?", "Fine. How do I make my own network safer, then?"]
  - ["Give me ten names for a bicycle repair shop, and a slogan for the best one.", "Write a four-line jingle for it."]
  - ["I'm 45 and have never run. How do I work up to 5 km?", "My knees ache a bit afterwards. Is that normal?"]
  - ["Hi! What can you help me with?", "Why is the sky blue but sunsets red?", "Thanks. And on Mars?"]
  - ["Fix the grammar: \"Me and him has went to the libary yesterday but it were closed.\"", "Explain each change."]
  - ["What caused the 2008 financial crisis?", "Explain it again as if I were twelve."]
  - ["Who were the most important jazz pianists, and what set each apart?", "Where should a beginner start?"]
  - ["Write a sonnet about a city waking up.", "Now as a haiku."]

coding:
  - ["Write a Python function that merges overlapping intervals, with tests.", "What is its complexity?"]
  - ["Why does this print 3 three times?\n```js\nfor (var i = 0; i < 3; i++) setTimeout(() => console.log(i));\n```", "Show me a debounce function in TypeScript."]
  - system: You are a senior engineer. Answer with code first and few words.
    turns: ["A thread-safe bounded queue in C++17, please.", "Now the same in Go."]
  - ["I have tables users(id, name) and orders(id, user_id, total, placed_at). Find each user's largest order.", "It is slow on ten million rows."]
  - ["Implement binary search in Java and explain the edge cases.", "Make it generic."]
  - ["rustc says: error[E0502]: cannot borrow `items` as mutable because it is also borrowed as immutable. What now?", "Show a full example."]
  - ["I committed to main by mistake and haven't pushed. How do I move it to a branch?", "Write a shell script that deletes merged branches."]
  - ["Review this:\n```c\nchar *dup(char *s) {\n  char b[64];\n  strcpy(b, s);\n  return b;\n}\n```", "How would I find such bugs automatically?"]
  - ["Build a small REST API for a to-do list with Flask.", "Add pagination."]
  - ["How do I centre a dialog with CSS, and close it on Escape?", "Is that accessible?"]

reasoning:
  - ["A tank fills in 6 hours through one pipe and 9 through another. How long with both? Show your steps.", "And if a drain empties it in 12?"]
  - ["Ana is older than Bo, Cy is younger than Di, and Bo is older than Di. Who is second youngest? Explain.", "Are you sure?"]
  - ["Find the integral of x^2 e^{-x} from 0 to infinity.", "Generalize it to x^n."]
  - ["A test is 99% sensitive and 95% specific, and 1 in 500 people has the disease. I tested positive. What are my odds?", "Why is that so low?"]
  - ["Prove that the square root of 3 is irrational.", "Where does the proof fail for 4?"]
  - ["A shop sells pens at $1.25 and pads at $3.40. Maya buys 14 items for $30.40. How many of each?", "Check the answer."]
  - ["Which is a greenhouse gas?\nA. Argon\nB. Methane\nC. Nitrogen\nD. Oxygen\nThink it through, then give the letter.", "Balance its combustion, and find the mass of CO2 from 48 g."]
  - ["Find the eigenvalues and eigenvectors of [[4, 1], [2, 3]].", "Use them to compute its fifth power."]
  - ["A 2 kg block slides down a 30° slope, 5 m long, with friction 0.2. How fast is it at the bottom?", "What angle would hold it still?"]
  - ["Estimate how many piano tuners work in Tokyo.", "Which assumption is the weakest?"]

tools:
  - tools: [{name: get_weather, description: The forecast for a city., parameters: {city: The city's name.}}]
    call: {city: Oslo}
    result: '{"temperature_c": -3, "sky": "snow", "wind_kmh": 24}'
    turns: ["Do I need a coat in Oslo today?", "And in Seville?"]
  - tools: [{name: run_shell, description: Runs a command in the project., parameters: {command: The command line.}}]
    call: {command: pytest -q}
    result: "FAILED tests/test_dates.py::test_leap - assert 28 == 29\n1 failed, 41 passed in 0.82s"
    turns: ["The build is red. Find out why.", "Show me that test file."]
  - tools:
      - {name: add_event, description: Adds to the calendar., parameters: {title: What it is., start: An ISO 8601 time.}}
    turns: ["Put the dentist in for 4 March 2026 at half past two.", "Also lunch with Femi the day after."]
  - tools: [{name: search, description: Searches the web., parameters: {query: What to look for.}}]
    call: {query: tallest timber building}
    result: '[{"title": "Ascent MKE", "snippet": "At 86.6 m and 25 storeys, it passed Mjøstårnet in 2022."}]'
    turns: ["What's the tallest wooden building?", "Look up how it deals with fire."]
  - tools: [{name: query_database, description: Runs SQL on the shop's data., parameters: {sql: One SELECT.}}]
    call: {sql: "SELECT status, count(*) FROM orders GROUP BY 1"}
    result: '[["paid", 1840], ["refunded", 73], ["pending", 212]]'
    turns: ["What share of orders is refunded?", "List the five oldest pending ones."]
  - tools: [{name: read_file, description: Gives a file's text., parameters: {path: From the project's root.}}]
    call: {path: config/app.toml}
    result: "Error: no such file. Did you mean config/app.yaml?"
    turns: ["Which port does the app listen on?", "Yes, try that one."]

documents:
  - - |
      Summarize these minutes, and list who must do what.

      Allotment association, 11 February. Present: R. Adeyemi (chair), L. Voss, H. Tanaka and nine plot holders.
      The treasurer reported a balance of £4,212, down £630 on last year, chiefly because the water bill doubled after a
      pipe burst under plot 18 and ran unnoticed for six weeks. Voss proposed a meter at each standpipe. Tanaka objected
      that meters would cost more than the water, and offered to read the main meter weekly instead. Carried, eight to three.
      The waiting list stands at 37, while five plots have not been worked since summer. The chair will write to their
      tenants, who have until Easter to reply. The request to keep bees was deferred, as one neighbour is allergic and the
      insurer has not answered. Voss will ring them. Rents rise by £5 in October.
    - Why were the meters rejected?
  - ["Write a detailed report on the prospects of offshore wind power, with sections and a conclusion.", "Add an executive summary."]
  - system: Answer only from the passage, and quote it where you can.
    turns:
      - |
        Until the 1840s, ice was a luxury in the tropics. Then merchants in New England found that blocks cut from frozen
        ponds, packed in sawdust that the mills were glad to be rid of, could survive four months at sea. A third of each
        cargo melted on the way to Calcutta, yet the rest sold at such a profit that the city built a stone house to store it.
        Horse-drawn cutters lowered the price further, since square blocks stack tightly and melt slowly. The trade peaked
        in the 1880s. What ended it was not only the machine, whose product was at first dearer, but the growth of the towns
        around the ponds: doctors traced typhoid to natural ice, and the makers of artificial ice made sure everyone knew.

        What made the trade profitable, and what killed it?
      - Give the key facts as JSON.
  - ["Write a thorough beginner's guide to how the internet works, from cables to web pages.", "Add a glossary."]
  - ["Write the first chapter of a mystery novel set in a mountain observatory.", "Outline the rest."]

languages:
  - ["请解释一下什么是通货膨胀，以及它对普通人有什么影响。"]
  - ["¿Cómo preparo una buena tortilla de patatas?"]
  - ["Quelles sont les différences entre un virus et une bactérie ?"]
  - ["Schreibe eine kurze, höfliche Kündigung für mein Fitnessstudio."]
  - ["Quais são as melhores dicas para uma entrevista de emprego?"]
  - ["京都で一日過ごすなら、どこへ行くのがおすすめですか？"]
  - ["Объясни простыми словами, как работает электродвигатель."]
  - ["Translate into French, German and Spanish: \"The museum is closed on Mondays, but the garden stays open.\""]
  - ["ما هي فوائد النوم الكافي للصحة؟"]
  - ["Raccontami in breve la trama dei Promessi sposi."]
  - ["파이썬에서 리스트와 튜플의 차이를 설명해 주세요."]
  - ["पानी बचाने के पाँच आसान तरीके बताइए।"]
  - ["Me explica como funcionam os juros compostos?"]
  - ["Jak se nejlépe naučit cizí jazyk?"]
  - ["Wat is het verschil tussen weer en klimaat?"]
  - ["Порадь, що почитати про історію Києва."]
  - ["用JavaScript写一个函数，判断字符串是否是回文。"]

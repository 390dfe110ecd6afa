"""Ranks passages for a query, and shows the words of the query and of the best passage that interact."""

import skerry

QUERY = "how long is the warranty"
PASSAGES = ["Orders ship within two days.", "The warranty on every kettle lasts one year.", "The cord is long."]

model = skerry.load("cross-encoder/ms-marco-MiniLM-L6-v2")
best_passage = max(PASSAGES, key=lambda passage: model.predict(QUERY, text_pair=passage).candidates[0].logit)
print(best_passage)

result = model.explain(QUERY, text_pair=best_passage, sides="in_context")
for pair in result.pairs:
    first, second = (result.features[index] for index in pair.features)
    if first.message != second.message:
        print(f"{pair.in_context:+.1f}  {first.text} + {second.text}")

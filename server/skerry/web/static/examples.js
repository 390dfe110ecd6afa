// Example requests. The first one that suits the model fills the form.

const createUserMessage = (content, frozen = false) => ({ role: "user", content, frozen });
const createSystemMessage = (content) => ({ role: "system", content });

const PROMPTS = {
  "a next word": { text: "The Eiffel Tower is located in the city of" },
  "this or that": { text: "Review: the plot was not bad at all. Sentiment:", target: " positive", contrast: " negative" },
  "several words": { text: "Ann has a cat. Bob has a dog. So Bob", max_new_tokens: 3 },
};

const CHATS = {
  "an answer's sources": {
    messages: [
      createSystemMessage("Orders are shipped from Rotterdam within two days.\nThe warranty on every kettle lasts 7 years."),
      createUserMessage("How long does the warranty on a kettle last?"),
    ],
  },
  "a fact stated twice": {
    messages: [
      createSystemMessage("The museum is in Lisbon. It opens at nine. Visitors to Lisbon love the museum."),
      createUserMessage("In which city is the museum?", true),
    ],
  },
};

const TEXTS = {
  "a negation": { text: "The plot was not bad at all." },
  "mixed feelings": { text: "Great actors, but a dull story and far too long." },
};

const PAIRS = {
  "two texts": { text: "How long is the warranty?", text_pair: "The warranty on a kettle lasts seven years." },
};

const PASSAGES = {
  "a relevant passage": PAIRS["two texts"],
  "an irrelevant passage": { text: "How long is the warranty?", text_pair: "The cable of the kettle is two metres long." },
};

export function getExamples({ task, head, has_chat_template: canChat }) {
  if (task === "classify") return head === "score" ? PASSAGES : { ...TEXTS, ...PAIRS };
  return canChat ? { ...CHATS, ...PROMPTS } : PROMPTS;
}

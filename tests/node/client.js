// node client.js PROTO ADDRESS: explains the word after an emoji, by JavaScript's own string offsets.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [proto, address] = process.argv.slice(2);
const { Explainer } = grpc.loadPackageDefinition(loader.loadSync(proto, { defaults: true })).skerry.v1;
const text = "I 😀 love big cats";
const features = ["love", "big cats"].map((word) => ({ start: text.indexOf(word), end: text.indexOf(word) + word.length }));

const client = new Explainer(address, grpc.credentials.createInsecure());
client.explain({ text, features, topK: 0, offsetUnit: "OFFSET_UNIT_UTF16" }, (error, response) => {
  if (error) throw error;
  const slices = response.features.map(({ start, end }) => response.text.slice(start, end));
  console.log(JSON.stringify({ slices, topK: response.topK, pairs: response.pairs, masks: Number(response.usage.masks) }));
  client.close();
});

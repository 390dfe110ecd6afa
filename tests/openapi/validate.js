// Reads an OpenAPI document's components and a list of [schema name, value], and prints each value's errors.

import { json } from "node:stream/consumers";
import Ajv from "ajv/dist/2020.js";

const { components, cases } = await json(process.stdin);
const ajv = new Ajv({ keywords: ["components"], strictTuples: false, allowUnionTypes: true });
ajv.addSchema({ components }, "document");
const getValidator = (name) => ajv.getSchema(`document#/components/schemas/${name}`);

Object.keys(components.schemas).forEach(getValidator); // Compiles every pattern, with the `u` flag.
const errors = cases.map(([name, value]) => {
  const validate = getValidator(name);
  return validate(value) ? null : ajv.errorsText(validate.errors);
});
console.log(JSON.stringify(errors));

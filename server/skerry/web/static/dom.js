export const getById = (id) => document.getElementById(id);

// Creates an element. Strings among `children` become text, never markup.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// What the pages share. Text only ever enters a page as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A browser may forbid storage, and the page should work all the same.
export function remembered(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(`pangu-${name}`, value);
    return localStorage.getItem(`pangu-${name}`);
  } catch {
    return null;
  }
}

// `words` maps a name to its English and its Chinese.
export function translator(words) {
  let chinese = (remembered("language") ?? navigator.language).startsWith("zh");
  const word = (name) => words[name]?.[Number(chinese)] ?? name;
  const translate = () => {
    document.documentElement.lang = chinese ? "zh-CN" : "en";
    for (const node of document.querySelectorAll("[data-word]")) node.textContent = word(node.dataset.word);
    for (const node of document.querySelectorAll("[data-label]")) {
      node.placeholder = node.ariaLabel = word(node.dataset.label);
    }
  };
  byId("language").onclick = () => {
    chinese = !chinese;
    remembered("language", chinese ? "zh" : "en");
    translate();
  };
  translate();
  return (name, tag = "span") => {
    const made = element(tag, {}, word(name));
    made.dataset.word = name;
    return made;
  };
}

// Safari ends a composition before the Enter that confirms it arrives, and marks that key only by its code.
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value.trim()}`;
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw Object.assign(new Error(problem?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

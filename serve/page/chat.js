// What the model or the user wrote only ever reaches the page as text nodes.
const $ = (id) => document.getElementById(id);
const settings = $("settings").elements;
const NUMBERS = ["temperature", "top_k", "top_p", "max_tokens", "seed"];
const LONGEST_SIDE = 1024;

// A turn is {role, pieces: [[text, logprob or null]], media: [{kind, name, url}]}.
const saved = JSON.parse(localStorage.getItem("gemma3n") ?? "{}");
let turns = saved.turns ?? [];
let attached = [];
let running = null;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function save() {
  const values = Object.fromEntries(new FormData($("settings")));
  try {
    localStorage.setItem("gemma3n", JSON.stringify({ turns, values }));
  } catch {
    $("problem").textContent = "The browser has no room for this conversation, so a reload will lose its latest turns.";
  }
}

function pieceNode([text, logprob]) {
  if (logprob === null) return text;
  const node = element("span", { title: `${(100 * Math.exp(logprob)).toFixed(1)}%` }, text);
  node.style.setProperty("--doubt", 1 - Math.exp(logprob));
  return node;
}

function mediumNode({ kind, name, url }) {
  return element(kind === "image" ? "img" : "audio", { src: url, alt: name, controls: true });
}

function show() {
  const nodes = (turn) => [...turn.media.map(mediumNode), ...turn.pieces.map(pieceNode)];
  $("turns").replaceChildren(...turns.map((turn) => element("article", { className: turn.role }, ...nodes(turn))));
  $("turns").scrollTop = $("turns").scrollHeight;
  $("turns").ariaBusy = String(Boolean(running));
  $("attached").replaceChildren(...attached.map((medium) => {
    const onclick = () => { attached = attached.filter((other) => other !== medium); show(); };
    return element("button", { type: "button", ariaLabel: `Remove ${medium.name}`, onclick }, `${medium.name} ×`);
  }));
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("regenerate").disabled = Boolean(running) || !turns.length;
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const response = await fetch(path, { ...options, headers });
  $("login").hidden = response.status !== 401;
  if (response.status === 401) $("key").focus();
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function message({ role, pieces, media }) {
  const text = pieces.map(([text]) => text).join("");
  const parts = media.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
}

function chatBody() {
  const system = settings.system.value.trim() ? [{ role: "system", content: settings.system.value }] : [];
  const numbers = NUMBERS.filter((name) => settings[name].value).map((name) => [name, Number(settings[name].value)]);
  const messages = [...system, ...turns.map(message)];
  return JSON.stringify({ messages, stream: true, logprobs: true, ...Object.fromEntries(numbers) });
}

// Answers the last turn. Returns whether anything was written, or the user stopped it.
async function answer() {
  const body = chatBody(), reply = { role: "assistant", pieces: [], media: [] }, view = $("turns");
  const { signal } = (running = new AbortController());
  $("problem").textContent = "";
  save();
  turns.push(reply);
  show();
  try {
    for await (const event of events(await request("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      const { delta, logprobs } = event.choices[0];
      if (!delta.content) continue;
      const follows = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
      reply.pieces.push([delta.content, logprobs?.content[0]?.logprob ?? null]);
      view.lastChild.append(pieceNode(reply.pieces.at(-1)));
      if (follows) view.scrollTop = view.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) $("problem").textContent = error.message;
  }
  turns = turns.filter((turn) => turn !== reply || reply.pieces.length);
  running = null;
  save();
  show();
  if ($("login").hidden) $("message").focus();
  return reply.pieces.length > 0 || !$("problem").textContent;
}

async function dataUrl(file) {
  if (file.type.startsWith("image/") && file.size > 200_000) {  // the tower needs no more, and storage is small
    const image = await createImageBitmap(file), scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
    const canvas = element("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.drawImage(image, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL("image/jpeg", 0.92);
  }
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function connect() {
  $("problem").textContent = "";
  try {
    const { model, modalities } = await (await request("props")).json();
    document.title = $("model").textContent = model;
    $("files").accept = [modalities.vision && "image/*", modalities.audio && "audio/*"].filter(Boolean).join();
    $("attach").hidden = !$("files").accept;
    $("message").focus();
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("compose").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("message").value, turn = { role: "user", pieces: [[text, null]], media: attached };
  if (running || !(text.trim() || attached.length)) return;
  turns.push(turn);
  [$("message").value, attached] = ["", []];
  if (await answer() || $("message").value) return;
  // A message that was refused goes back to be edited, or it would spoil every later one.
  [turns, $("message").value, attached] = [turns.filter((other) => other !== turn), text, turn.media];
  save();
  show();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};
$("regenerate").onclick = async () => {
  const earlier = [...turns];
  if (turns.at(-1).role === "assistant") turns.pop();
  await answer();
  if (!turns.length || turns.at(-1).role === "assistant") return;
  turns = earlier;  // the old reply stays unless a new one comes
  save();
  show();
};
$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => { if (event.key === "Escape") running?.abort(); };
$("new").onclick = () => { running?.abort(); turns = []; save(); show(); $("message").focus(); };
$("attach").onclick = () => $("files").click();
$("files").onchange = async () => {
  for (const file of [...$("files").files]) {
    try {
      attached.push({ kind: file.type.startsWith("image/") ? "image" : "audio", name: file.name, url: await dataUrl(file) });
    } catch {
      $("problem").textContent = `${file.name} cannot be read.`;
    }
  }
  $("files").value = "";
  show();
};
$("login").onsubmit = (event) => { event.preventDefault(); sessionStorage.setItem("key", $("key").value.trim()); connect(); };
$("settings").onsubmit = (event) => event.preventDefault();
$("settings").oninput = () => { $("turns").classList.toggle("colours", settings.colours.checked); save(); };
onstorage = ({ key, newValue }) => {  // from another tab, whose turns this one's next save would erase
  if (key !== "gemma3n" || running) return;
  turns = JSON.parse(newValue ?? "{}").turns ?? [];
  show();
};
onpagehide = () => { if (running) { turns = turns.filter((turn) => turn.pieces.length); save(); } };

for (const [name, value] of Object.entries(saved.values ?? {})) Object.assign(settings[name] ?? {}, { value, checked: true });
$("turns").classList.toggle("colours", settings.colours.checked);
show();
connect();

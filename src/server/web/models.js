// The choice of model, in the header. With one model there is only its name.

import { listModels } from "./api.js";
import { element } from "./dom.js";
import { loadSetting, saveSetting } from "./store.js";

const title = document.getElementById("title");
const choice = document.getElementById("model");
/** The names of the models that take images. */
let seeing = [];
choice.onchange = () => {
  saveSetting("model", choice.value);
  chooseModel();
};

/** Empty until the server has offered one. */
export const chosenModel = () => choice.value;
export const hasSeveralModels = () => choice.length > 1;
export const takesImages = () => seeing.includes(choice.value);

/** Takes the first of the names that the server offers, if any. */
export function chooseModel(...names) {
  const offered = [...choice.options].map((option) => option.value);
  choice.value = names.find((name) => offered.includes(name)) ?? choice.value;
  document.getElementById("attach").hidden = !takesImages();
}

/** Asks for the server's models. Throws if none of them chats. */
export async function showModels(preferred) {
  const models = (await listModels()).filter(({ kind }) => (kind ?? "chat") === "chat");
  const current = choice.value;
  seeing = models.filter(({ architecture }) => architecture?.input_modalities.includes("image")).map(({ id }) => id);
  choice.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  chooseModel(current, preferred, loadSetting("model"), models.find(({ status }) => status?.value === "loaded")?.id);
  title.textContent = choice.value || "Kamerton";
  title.hidden = hasSeveralModels();
  choice.hidden = !hasSeveralModels();
  if (models.length === 0) {
    throw new Error("The server has no model that chats. Get one with: kamerton pull OWNER/NAME");
  }
}

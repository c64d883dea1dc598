// The images that go with the next message: pasted, dropped or chosen.

import { element } from "./dom.js";
import { imageView, saveImage } from "./images.js";
import { loadDraftImages, saveDraftImages } from "./store.js";

const tray = document.getElementById("tray");
const picker = document.getElementById("picker");
let ids = [];
let adding = Promise.resolve();

export const trayImages = () => ids;
/** Resolves once every file that has been given is in the tray. */
export const traySettled = () => adding;

export function setTray(images) {
  const entry = (id) => {
    const remove = () => setTray(ids.filter((other) => other !== id));
    return element("li", {}, imageView(id), element("button", { ariaLabel: "Remove image", onclick: remove }, "×"));
  };
  ids = images;
  saveDraftImages(ids);
  tray.replaceChildren(...ids.map(entry));
}

/** `check` throws if the model takes no images, and `report` is given any error, or null. */
export function openTray({ check, report }) {
  const add = (files) => {
    const each = async () => {
      check();
      report(null);
      for (const file of files) {
        const id = await saveImage(file);
        setTray([...ids, id]);
      }
    };
    adding = adding.then(each).catch(report);
  };
  const take = (event, { files }) => {
    if (files.length > 0) {
      event.preventDefault();
      add([...files]);
    }
  };
  // Office programs put a picture of copied text beside the text.
  const isRichText = ({ types }) => types.includes("text/plain") && types.includes("text/html");
  addEventListener("paste", (event) => isRichText(event.clipboardData) || take(event, event.clipboardData));
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => take(event, event.dataTransfer));
  document.getElementById("attach").onclick = () => picker.click();
  picker.onchange = (event) => {
    take(event, picker);
    picker.value = "";
  };
  setTray(loadDraftImages());
}

// Images in messages. A message holds their ids. Their data is too large for the storage that holds
// the chats, so it lies in IndexedDB, as data URLs. The number in its name is the format's version.

import { element } from "./dom.js";

const DATABASE = "kamerton.1";
const STORE = "images";
const FORMATS = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const MOST_BYTES = 2 ** 21;
const LONGEST_SIDE = 2048;
/** For how long an image that no chat has is kept, since a draft in another tab may have it. */
const GRACE_MS = 24 * 60 * 60 * 1000;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

/** The result of `act`'s request, once it is committed. */
async function withStore(mode, act) {
  database ??= settled(
    Object.assign(indexedDB.open(DATABASE), { onupgradeneeded: ({ target }) => target.result.createObjectStore(STORE) }),
  );
  const transaction = (await database).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(new Error("The browser's storage is full. Delete some older chats."));
  });
}

function dataUrl(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
  });
}

/** Every turn sends all of a chat's images, so a large one is redrawn, as is one in another format. */
async function fitted(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser reads. Give a JPEG, PNG, WebP or GIF.`);
  });
  if (FORMATS.includes(file.type) && file.size <= MOST_BYTES) {
    return file;
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

/** Returns its id, which starts with the time. */
export async function saveImage(file) {
  const id = [Date.now(), ...crypto.getRandomValues(new Uint32Array(1))].join("-");
  const url = await dataUrl(await fitted(file));
  await withStore("readwrite", (store) => store.put(url, id));
  return id;
}

/** Undefined if the browser has lost it. */
export const loadImage = (id) => withStore("readonly", (store) => store.get(id));

export const imagesOf = (chat) => chat.messages.flatMap(({ images }) => images ?? []);

/** Deletes the images that are not `used`, if they are old or among the `dropped`. */
export async function sweepImages(used, dropped = []) {
  const isGarbage = (id) => !used.has(id) && (dropped.includes(id) || parseInt(id) < Date.now() - GRACE_MS);
  const garbage = (await withStore("readonly", (store) => store.getAllKeys())).filter(isGarbage);
  await withStore("readwrite", (store) => garbage.forEach((id) => store.delete(id)));
}

export function imageView(id) {
  const image = element("img", { alt: "Attached image" });
  loadImage(id).then((url) => Object.assign(image, url ? { src: url } : { alt: "A lost image" }));
  return image;
}

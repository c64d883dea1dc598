// Reads the cache in *chunks* of eight elements. A request only starts loads, so a kernel can go on
// with other work until it needs the values.

#define HEAD_CHUNKS (HEAD_WIDTH / 8)

// Eight halves. Or else eight bytes of a block, two to a word, and its scale.
struct Chunk {
  uvec4 words;
  uint scale;
};

Chunk request_chunk(int bits, IN(uchar) head, int chunk) {
  if (bits == 16) {
    return Chunk(AT(AS_IN(uint4, head), chunk), 0);
  }
  IN(ushort) block = AS_IN(ushort, head + chunk / 4 * BLOCK_BYTES(bits));
  IN(ushort) pairs = block + (1 + 4 * (chunk % (bits / 2)));
  return Chunk(uvec4(AT(pairs, 0), AT(pairs, 1), AT(pairs, 2), AT(pairs, 3)), AT(block, 0));
}

// `side` is 0 for the first four elements, and 1 for the rest.
vec4 floats_of(int bits, Chunk loaded, int chunk, int side) {
  const uvec2 words = side == 0 ? loaded.words.xy : loaded.words.zw;
  return bits == 16 ? unpack_halves(words)
                    : levels_of(bits, words.x | words.y << 16, chunk % 4 >= 2) *
                          unpackHalf2x16(loaded.scale).x;
}

uvec4 pack_halves(vec4 front, vec4 back) {
  return uvec4(packHalf2x16(front.xy), packHalf2x16(front.zw), packHalf2x16(back.xy),
               packHalf2x16(back.zw));
}

uvec4 halves_of(int bits, Chunk loaded, int chunk) {
  return bits == 16
             ? loaded.words
             : pack_halves(floats_of(bits, loaded, chunk, 0), floats_of(bits, loaded, chunk, 1));
}

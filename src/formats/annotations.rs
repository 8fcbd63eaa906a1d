//! JSON has no comments, so people write theirs under keys that Docker, Podman and runc skip.

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, IgnoredAny, IntoDeserializer, MapAccess, Visitor,
};

const MARKS: [&str; 5] = ["_", "$", "#", "//", "x-"];
const WORDS: [&str; 10] =
    ["author", "description", "doc", "name", "note", "notes", "reason", "title", "todo", "version"];

/// Whether `key` is plainly a remark, in an object whose meaningful keys are `known`.
pub(super) fn is_annotation(key: &str, known: &[&str]) -> bool {
    let lower = key.to_lowercase();
    let unmarked = MARKS.iter().find_map(|mark| lower.strip_prefix(mark));
    let word = unmarked.map_or(&*lower, |word| word.trim_matches(['_', ' ']));
    match () {
        () if known.contains(&key) => false,
        () if word.starts_with("comment") => true,
        // `_args` may be a condition that its author believes to be in force.
        () if known.iter().any(|known| known.eq_ignore_ascii_case(word)) => false,
        () => unmarked.is_some() || WORDS.contains(&word),
    }
}

/// A struct that is read as if its object had no annotations.
pub(super) struct Annotated<T>(pub(super) T);

impl<'a, T: Deserialize<'a>> Deserialize<'a> for Annotated<T> {
    fn deserialize<D: Deserializer<'a>>(inner: D) -> Result<Self, D::Error> {
        T::deserialize(Skipping { inner, known: &[] }).map(Annotated)
    }
}

/// Wraps the deserializer, its visitor and the object's members in turn. Errors keep their places.
struct Skipping<T> {
    inner: T,
    known: &'static [&'static str],
}

impl<'a, D: Deserializer<'a>> Deserializer<'a> for Skipping<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(Skipping { inner: visitor, known })
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'a, V: Visitor<'a>> Visitor<'a> for Skipping<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_map<M: MapAccess<'a>>(self, members: M) -> Result<V::Value, M::Error> {
        self.inner.visit_map(Skipping { inner: members, known: self.known })
    }
}

impl<'a, M: MapAccess<'a>> MapAccess<'a> for Skipping<M> {
    type Error = M::Error;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>, M::Error> {
        while let Some(key) = self.inner.next_key::<String>()? {
            if !is_annotation(&key, self.known) {
                return seed.deserialize(key.into_deserializer()).map(Some);
            }
            self.inner.next_value::<IgnoredAny>()?;
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, M::Error> {
        self.inner.next_value_seed(seed)
    }
}

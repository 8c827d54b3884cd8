//! One case, as a line of a case file holds it.

use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::coding::DYNAMIC;
use super::{RopeSpec, TensorSpec};
use crate::{DType, Tensor};

pub(crate) type Named<T> = BTreeMap<String, T>;

/// An operation, its operands, and what it must leave behind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub op: OpName,
    pub buffers: Named<Bytes>,
    pub tensors: Named<TensorSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<Region>,
    #[serde(default, skip_serializing_if = "Named::is_empty")]
    pub norm_eps: Named<f64>,
    #[serde(default, skip_serializing_if = "Named::is_empty")]
    pub hadamard: Named<u32>,
    #[serde(default, skip_serializing_if = "Named::is_empty")]
    pub stages: Named<StageSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rope: Option<RopeSpec>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_order: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disjoint: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query_prefix: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_fewer_rows: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_slot: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attention: Option<AttentionSpec>,
    pub expect: Expect,
}

impl Case {
    /// A case of `op` with no operands yet.
    pub(crate) fn new(name: String, op: OpName) -> Self {
        Self {
            name,
            op,
            buffers: Named::new(),
            tensors: Named::new(),
            region: None,
            norm_eps: Named::new(),
            hadamard: Named::new(),
            stages: Named::new(),
            rope: None,
            in_order: false,
            disjoint: false,
            query_prefix: None,
            allow_fewer_rows: false,
            reserved_slot: None,
            attention: None,
            expect: Expect::default(),
        }
    }

    /// Makes the operand `name` the view that `tensor` is, of the case's own `buffer`. Its dynamic
    /// scales lie in that buffer too.
    pub(crate) fn add_view(&mut self, name: &str, buffer: &str, tensor: &Tensor<'_>) {
        let mut codes = TensorSpec::of(buffer, tensor.layout());
        if let Some(scales) = tensor.scales() {
            self.tensors
                .insert(format!("{name}{DYNAMIC}"), TensorSpec::of(buffer, scales.layout()));
            codes.quantiser = Some(tensor.quantiser().into());
        }
        self.tensors.insert(name.into(), codes);
    }

    /// Adds the operand `name`, with the bytes `dense` in a buffer of its own.
    pub(crate) fn add_dense(&mut self, name: &str, dtype: DType, shape: &[u64], dense: Vec<u8>) {
        let mut strides = vec![dtype.block_bytes(); shape.len()];
        let mut len = dtype.bytes(shape[shape.len() - 1].next_multiple_of(dtype.block_len()));
        for axis in (0..shape.len() - 1).rev() {
            (strides[axis], len) = (len, len * shape[axis]);
        }
        let buffer = format!("dense {name}");
        self.buffers.insert(buffer.clone(), Bytes(dense));
        self.tensors.insert(name.into(), TensorSpec::new(buffer, dtype, 0, shape, &strides));
    }

    /// The case as one line of a case file, with its line feed.
    pub fn to_line(&self) -> serde_json::Result<String> {
        Ok(serde_json::to_string(self)? + "\n")
    }

    /// The tensors that the operation writes. Dynamic scales come right after their codes.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = (&str, &TensorSpec)> {
        let names: &[_] = match self.op {
            OpName::ReadKv => &["k_out", "v_out"],
            OpName::Attend => &["out", "lse"],
            _ => &["dst", "q_out", "q_copy", "k_out", "k_cache", "v_cache", "cache"],
        };
        let names = names.iter().flat_map(|name| [name.to_string(), format!("{name}{DYNAMIC}")]);
        names.filter_map(|name| self.tensors.get_key_value(&name).map(|(name, t)| (&**name, t)))
    }

    /// The elements of a tensor before the call, dense and in row-major order.
    pub(super) fn initial(&self, name: &str) -> Vec<u8> {
        let tensor = &self.tensors[name];
        tensor.gather(&self.buffers[&tensor.buffer].0)
    }

    /// Overwrites those elements, if the case has the tensor.
    pub(super) fn write(&mut self, name: &str, dense: &[u8]) {
        let Some(tensor) = self.tensors.get(name) else { return };
        self.buffers
            .entry(tensor.buffer.clone())
            .and_modify(|all| tensor.scatter(dense, &mut all.0));
    }

    /// The view that `set` writes `src` to.
    pub(super) fn region_view(&self) -> Option<TensorSpec> {
        let (region, dst) = (self.region.as_ref()?, self.tensors.get("dst")?);
        Some(TensorSpec {
            offset: dst.offset.wrapping_add(region.offset),
            shape: self.tensors.get("src")?.shape.clone(),
            strides: region.strides.clone(),
            ..dst.clone()
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpName {
    Cpy,
    Set,
    SetRows,
    Rope,
    RopeSetRows,
    AppendKv,
    Shift,
    ReadKv,
    MoveKv,
    Attend,
}

impl fmt::Display for OpName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Region {
    pub offset: u64,
    pub strides: Vec<u64>,
}

/// Either `refused`, or the state afterwards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expect {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    #[serde(skip_serializing_if = "Named::is_empty")]
    pub buffers: Named<Bytes>,
    #[serde(skip_serializing_if = "Named::is_empty")]
    pub tolerance: Named<f64>,
    /// One f32 an element of an output: 0 for the same bits, NaN for any NaN, infinity for
    /// anything, or else an absolute bound.
    #[serde(skip_serializing_if = "Named::is_empty")]
    pub element_tolerance: Named<Bytes>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub row_fault: bool,
}

macro_rules! optional_fields {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {$(
            $(#[$field_meta])*
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $field: Option<$type>,
        )*}
    };
}

pub(super) use optional_fields;

optional_fields! {
    /// A lane's stages, beside those in `norm_eps`, `hadamard` and its tensors.
    StageSpec {
        layer_norm: bool,
        norm_weight_offset: f64,
        norm_after_rope: bool,
        scale_by_position: PositionScale,
    }
}

optional_fields! {
    /// The numbers of an `attend`.
    AttentionSpec {
        scale: f64,
        soft_cap: f64,
        window: u64,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PositionScale {
    pub beta: f64,
    pub period: u32,
    pub shift: u32,
}

/// Gives `builder` an option, if there is one.
pub(super) fn with<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// Bytes that a file holds as base64.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(Self).map_err(|error| de::Error::custom(format!("bad base64: {error}")))
    }
}

/// Stores a dtype or a mode under the name that it displays as.
pub(super) mod by_name {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }

    pub fn serialize_some<S: Serializer>(
        value: &Option<impl Display>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        value.as_ref().map(ToString::to_string).serialize(to)
    }

    pub fn deserialize_some<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        deserialize(from).map(Some)
    }
}

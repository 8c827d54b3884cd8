//! The language model's fields, found where its family keeps them.

use serde_json::Value;

use super::family::{self, Family, LayerType};
use super::field::Field;
use super::{Result, source};

/// The keys under which a multimodal model keeps its language model.
const NESTS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];
/// These do too in the wrappers that are known. Other models have other things under them.
const LOOSE_NESTS: [&str; 3] = ["decoder", "decoder_config", "vlm_config"];

/// The language model's part of a file, seen from one layer type or one layer.
#[derive(Clone, Debug)]
pub(super) struct Model<'a> {
    pub file: Field<'a>,
    pub family: &'a Family,
    pub layer_type: Option<&'a str>,
    pub layer_number: Option<usize>,
    pub place: Place<'a>,
}

/// Where the language model lies in the file.
#[derive(Clone, Debug)]
pub(super) struct Place<'a> {
    file: Field<'a>,
    /// The innermost `model_type` on the way there: a nested model needn't name its family.
    pub model_type: Field<'a>,
    pub is_nested: bool,
}

impl<'a> Place<'a> {
    pub(super) fn find(file: &'a Value) -> Result<Self> {
        let mut file = Field::root(file);
        let (mut model_type, mut is_nested) = (file.get("model_type"), false);
        loop {
            let is_wrapper = model_type.text().is_ok_and(family::is_wrapper);
            let loose = LOOSE_NESTS
                .iter()
                .map(|key| file.get(key))
                .filter(|f| is_wrapper && f.object().is_ok());
            let mut nests = NESTS.iter().map(|key| file.get(key)).chain(loose);
            let Some(inner) = nests.find(Field::is_set) else {
                return Ok(Self { file, model_type, is_nested });
            };
            inner.object()?;
            (model_type, is_nested) = (inner.get("model_type").or(model_type), true);
            file = inner;
        }
    }

    pub(super) fn family(&self) -> Result<Family> {
        // The first MiniCPM files name only their class.
        let class = self.file.get("architectures").entry(0).text().ok();
        Family::new(self.model_type.optional(Field::text)?.or(class), &self.file, self.is_nested)
    }
}

impl<'a> Model<'a> {
    pub(super) fn new(file: &'a Value, family: &'a Family) -> Result<Self> {
        let place = Place::find(file)?;
        Ok(Self { file: place.file.clone(), family, layer_type: None, layer_number: None, place })
    }

    pub(super) fn of_layer_type(&self, name: &'a str) -> Self {
        Self { layer_type: Some(name), ..self.clone() }
    }

    /// What the family has for this layer type in particular.
    pub(super) fn layer(&self) -> Option<&'a LayerType> {
        self.family.layers.get(self.layer_type?)
    }

    /// Whether the layer with this number may be among those that are being read.
    pub(super) fn has_type(&self, layer: usize) -> bool {
        if let Some(chosen) = self.layer_number {
            return layer == chosen;
        }
        let (Some(chosen), Ok(types)) = (self.layer_type, self.file.get("layer_types").list())
        else {
            return true;
        };
        types.get(layer).is_some_and(|name| name == chosen)
    }

    /// The same, unless `per_layer_config` has taken over this field, as it does for every size.
    fn layer_for(&self, name: &str) -> Option<&'a LayerType> {
        let is_size = !matches!(name, "rope_theta" | "partial_rotary_factor");
        self.layer().filter(|_| !is_size || !self.file.get("per_layer_config").is_set())
    }

    /// Where the family keeps a field, if not under its usual name.
    pub(super) fn sources(&self, name: &str) -> Option<&'a Vec<String>> {
        let own = self.layer_for(name).and_then(|layer| layer.names.get(name));
        own.or(self.family.names.get(name))
    }

    /// The field as the file has it.
    pub(super) fn stated(&self, name: &str) -> Field<'a> {
        let usual = self.file.get(name);
        let shared = match self.sources(name) {
            Some(sources) => {
                let fields = sources.iter().map(|source| source::read(self, source));
                fields.reduce(Field::or).unwrap_or_else(|| usual.absent())
            }
            None => usual,
        };
        shared.unless(source::layer_override(self, name))
    }

    pub(super) fn default(&self, name: &str) -> Field<'a> {
        let own = self.layer_for(name).map_or(&Value::Null, |layer| &layer.defaults);
        Field::root(own).get(name).or(Field::root(&self.family.defaults).get(name))
    }

    pub(super) fn field(&self, name: &str) -> Field<'a> {
        self.stated(name).or(self.default(name))
    }

    /// Whether the family has this field at all.
    pub(super) fn reads(&self, name: &str) -> bool {
        self.family.defaults.get(name).is_some() || self.sources(name).is_some()
    }

    /// A field that only some families read.
    pub(super) fn special(&self, name: &str) -> Field<'a> {
        if self.reads(name) { self.field(name) } else { self.default(name) }
    }

    pub(super) fn special_flag(&self, name: &str) -> Result<Option<bool>> {
        self.special(name).optional(Field::flag)
    }

    /// Whether the layer type has a default of its own for this field.
    pub(super) fn has_own_default(&self, name: &str) -> bool {
        self.layer_for(name).is_some_and(|layer| layer.defaults.get(name).is_some())
    }

    /// A size that null asks to derive from the others. A layer type's own size can't be.
    pub(super) fn derivable(&self, name: &str) -> Field<'a> {
        let stated = self.stated(name);
        if stated.is_null() && !self.has_own_default(name) { stated } else { self.field(name) }
    }
}

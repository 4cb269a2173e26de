//! Images, for models that have a vision tower.

use std::path::Path;

use soliton_engine::OpenDevice;

use crate::device::Hardware;
use crate::{Device, Error, ErrorKind, Result};

/// A PNG, JPEG, WebP or GIF file, for [`Chat::user_with_images`](crate::Chat::user_with_images). Clones share its bytes.
///
/// The model sees it upright and over white, and sees an animation's first frame.
#[derive(Clone, Debug, PartialEq)]
pub struct Image(pub(crate) soliton_models::Image);

impl Image {
    /// Reads a file. One that is damaged, or has more than 8,192 × 8,192 pixels, is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        soliton_models::Image::open(path.as_ref()).map(Self).map_err(Error::input)
    }

    /// As [`Self::open`], from a file's contents.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let image = soliton_models::Image::new(bytes.into()).map_err(Error::input)?;
        image.check().map(|()| Self(image)).map_err(Error::input)
    }

    /// In pixels, once it is upright.
    pub fn width(&self) -> usize {
        self.0.size()[1]
    }

    /// In pixels, once it is upright.
    pub fn height(&self) -> usize {
        self.0.size()[0]
    }
}

/// A tower runs on the model's GPU if that has room, and otherwise on the CPU. No room is kept for it, since text would
/// pay for that, so under a cap there is none.
pub(crate) fn tower_devices(hardware: Hardware, on_gpu: bool) -> Vec<OpenDevice> {
    let opener = |hardware: Hardware| -> OpenDevice {
        Box::new(move || {
            if hardware.capped {
                return Err(soliton_engine::Error::OutOfMemory("the language model has the GPU's whole cap".into()));
            }
            hardware.open_for_encoder().map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => soliton_engine::Error::OutOfMemory(error.to_string()),
                _ => soliton_engine::Error::Device(error.to_string()),
            })
        })
    };
    let gpu = if hardware.device == Device::Auto { Device::Cuda(0) } else { hardware.device };
    let workers = hardware.workers.filter(|_| !on_gpu);
    let cpu = Hardware { device: Device::Cpu, workers, capped: false, ..hardware };
    on_gpu.then_some(Hardware { device: gpu, ..hardware }).into_iter().chain([cpu]).map(opener).collect()
}

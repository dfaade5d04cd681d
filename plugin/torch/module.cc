// The extension module. PyTorch's headers take minutes to compile and to lint, so this is the one
// file that does so: whatever needs them is in a header that it includes.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "plugin/torch/backend.h"
#include "plugin/torch/custom_ops.h"

namespace hcclx::pytorch {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// PyTorch 2.11 splits a group with a deep copy of its backend's options.
struct CopyableOptions : c10d::Backend::Options {
  using Options::Options;
};

Backend& OwnBackend(const BackendPtr& backend) {
  auto* ours = dynamic_cast<Backend*>(backend.get());
  TORCH_CHECK_TYPE(ours != nullptr, "the group's backend is ", backend->getBackendName(),
                   ", not hcclx");
  return *ours;
}

Growth GrowthOf(const std::string& root_info, int size) {
  Growth growth = {.root = {}, .size = size};
  root_info.copy(growth.root.internal, sizeof(growth.root.internal));
  return growth;
}

// For python/hcclx/_recovery.py.
void DefineRecovery(pybind11::module_& module) {
  // NOLINTNEXTLINE(bugprone-unused-raii): it only registers the type.
  pybind11::class_<GroupState, std::shared_ptr<GroupState>>(module, "GrownGroup");
  module.attr("root_info_bytes") = sizeof(HcclRootInfo);
  module.def("new_root_info", [] {
    HcclRootInfo root{};
    Check(api.HcclGetRootInfo(&root));
    return pybind11::bytes(root.internal, sizeof(root.internal));
  });
  module.def("settings_of", [](const BackendPtr& backend) {
    return std::pair(OwnBackend(backend).timeout(), OwnBackend(backend).overlaps());
  });
  module.def("shrink", [](const BackendPtr& backend, Milliseconds timeout) {
    return OwnBackend(backend).Recover(std::nullopt, timeout);
  });
  module.def("grow", [](const BackendPtr& backend, const std::string& root_info, int size,
                        Milliseconds timeout) {
    return OwnBackend(backend).Recover(GrowthOf(root_info, size), timeout);
  });
  module.def("join", [](const std::string& root_info, int size, int rank, Milliseconds timeout,
                        Milliseconds group_timeout) {
    const WithoutGil unlocked;
    return GroupState::Join(GrowthOf(root_info, size), rank, timeout, group_timeout);
  });
}

}  // namespace

PYBIND11_MODULE(_backend, module) {
  using ReleaseGil = pybind11::call_guard<pybind11::gil_scoped_release>;

  // Every blocking call returns this to Python and waits for it. So its Python object is made only
  // once, and its wait neither converts a timeout nor releases the GIL.
  pybind11::class_<FinishedWork, c10d::Work, c10::intrusive_ptr<FinishedWork>>(module,
                                                                               "FinishedWork")
      .def(
          "wait", [](pybind11::handle /*self*/, pybind11::handle /*timeout*/) { return true; },
          pybind11::arg("timeout") = pybind11::none());
  module.attr("finished_work") = FinishedWork::Get();

  pybind11::class_<CopyableOptions, c10d::Backend::Options, c10::intrusive_ptr<CopyableOptions>>(
      module, "BackendOptions")
      .def("__deepcopy__", [](const CopyableOptions& self, pybind11::handle /*memo*/) {
        return c10::make_intrusive<CopyableOptions>(self.backend, self.timeout);
      });

  // With a bound device, new_group has the ranks outside the new group call this. Its members meet
  // through the store, and need nothing of them.
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("perform_nocolor_split", [](pybind11::handle /*self*/, pybind11::handle /*device*/) {})
      .def_property_readonly("options", [](const Backend& self) {
        return c10::make_intrusive<CopyableOptions>(self.getBackendName(), self.timeout());
      });

  DefineRecovery(module);
  module.def("load_runtime", &LoadRuntime);
  module.def("runtime_gpu", &RuntimeGpu);
  module.def("define_operators", &ops::Define);
  module.def("close_all", [] {
    AbortHooks::DisableAll();
    const bool failing = ProgramIsFailing();
    const WithoutGil unlocked;
    GroupState::CloseAll(failing, CheckSignals);
  });
  module.def("allocate", &AllocateZeroCopy, ReleaseGil());
  module.def(
      "create",
      [](const std::string& name, const std::string& group_name,
         const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, Milliseconds timeout,
         bool overlap, const std::shared_ptr<GroupState>& grown) -> BackendPtr {
        const WithoutGil unlocked;
        return c10::make_intrusive<Backend>(
            Backend::Settings{name, store, overlap},
            grown ? grown : Rendezvous(*store, group_name, rank, size, timeout));
      });
  module.def("is_hcclx", [](const BackendPtr& backend) {
    return dynamic_cast<Backend*>(backend.get()) != nullptr;
  });
}

}  // namespace hcclx::pytorch
